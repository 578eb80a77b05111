"""The tabs, one file each, and the dashboard that holds them."""
