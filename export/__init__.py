"""What deploys an export. Installed as `tfsgen.deploy`."""
