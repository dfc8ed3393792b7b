#!/bin/bash
#SBATCH --job-name=active-learning
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --time=00:10:00

# Submit from the repository root, with Rhapsody's environment active.
# No srun: the script runs once, finds the allocation and places the work on its nodes.
python examples/active_learning/campaign.py
