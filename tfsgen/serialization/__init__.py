"""Everything that tfsgen keeps on disk. Each format has a version, and nothing is unpickled."""
