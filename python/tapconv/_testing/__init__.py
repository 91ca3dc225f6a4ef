"""The float64 reference and the timers, which the tests, the command line and the benchmark share."""
