target_sources(foveate_host PRIVATE backend.cpp backward.cpp forward.cpp operands.cpp tiles.cpp
                                    ../planned_schedule.cpp)
