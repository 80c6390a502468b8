target_sources(foveate_host PRIVATE nvrtc_search.cpp)
