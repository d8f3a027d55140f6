"""What takes a trained model to a server: exports, model cards and uploads."""
