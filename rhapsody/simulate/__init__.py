"""The core and its policies on a virtual clock. See docs/simulate.md."""
