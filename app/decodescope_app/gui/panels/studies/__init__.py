"""The plots and views of the tools that stand alone: load sweeps, comparisons and checks."""
