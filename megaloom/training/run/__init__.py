"""A run's folder: its lock, its checkpoints, and how a job resumes, rolls back and stops."""
