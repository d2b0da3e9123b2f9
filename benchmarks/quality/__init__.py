"""How well the U-lens and its costly rivals find wrong answers. `run.sh` runs it all."""
