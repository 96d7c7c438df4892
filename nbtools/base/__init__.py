"""What every layer needs: errors, registries, progress and the display hook."""
