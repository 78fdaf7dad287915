"""The `lit-shift` command."""
