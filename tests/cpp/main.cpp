#include <gtest/gtest.h>

#include "foveate/foveate.h"

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
#ifdef NVRTC_FOLDER
  // As the Python package does, so that an NVRTC installed by pip serves.
  foveate_add_library_folder(NVRTC_FOLDER);
#endif
  return RUN_ALL_TESTS();
}
