"""Reading a Slurm job, and the command lines that start steps in it."""
