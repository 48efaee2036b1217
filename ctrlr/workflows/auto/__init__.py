"""--model auto, --cross auto and --trees: a search on a sample, before training proper."""
