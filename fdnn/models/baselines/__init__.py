"""Published architectures that the default generator is compared with."""
