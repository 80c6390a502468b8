target_sources(foveate_host PRIVATE backend.cpp tiles.cpp)
