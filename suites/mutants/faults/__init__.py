"""The mutants, by where their fault lies. Each module lists its own in `MUTANTS`."""
