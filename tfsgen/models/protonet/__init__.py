"""ProtoNet: the distance to class means. It is the baseline with a fixed metric."""
