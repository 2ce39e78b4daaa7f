"""`quantcheck submit` on a real Slurm: `./nox -s slurm`."""
