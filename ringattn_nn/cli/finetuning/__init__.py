"""The parts of `ringattn-nn finetune`."""
