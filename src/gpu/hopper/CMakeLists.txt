target_sources(foveate_host PRIVATE
  backend.cpp
  backward.cpp
  decode.cpp
  forward.cpp
  lazy_shape.cpp
  operands.cpp
  query_passes.cpp
  specs.cpp
  squares.cpp
  tiles.cpp
  ../planned_schedule.cpp)
