"""Speed benchmarks, experiments and build tools. `reproduce` and `bin/bench` run them."""
