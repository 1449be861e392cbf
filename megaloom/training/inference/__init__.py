"""What the model says, under the run's layout, with no change to the run."""
