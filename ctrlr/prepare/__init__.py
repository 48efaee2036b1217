"""From raw logs to blocks: tables, the encoder, the splitter and synthetic data."""
