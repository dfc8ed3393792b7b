"""Reading a Slurm job, the command lines that start steps in it, site profiles and batch scripts."""
