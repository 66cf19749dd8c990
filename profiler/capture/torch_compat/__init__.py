"""Every patch of torch and every private call, one file each, with its reason. docs/safety.md lists them."""
