"""Checks a flashinfer-bench solution on its workloads, and writes their Trace records."""
