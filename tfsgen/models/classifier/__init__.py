"""What all few-shot classifiers share."""
