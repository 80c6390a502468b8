"""The machinery of `foveate bench`.

A suite (`suites`) lists cases (`results`). Most cases are a race between contenders (`race`), timed
by a clock (`clocks`). `report` turns the rows that come out into tables and JSON.
"""
