"""Tools that write the models in `tfsgen/bundled`."""
