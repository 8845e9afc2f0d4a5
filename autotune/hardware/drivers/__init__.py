"""Access to devices and their meters, one file for each interface of a vendor or of the kernel."""
