"""Every kind of result as one PNG page: its report, with the window's own plots."""
