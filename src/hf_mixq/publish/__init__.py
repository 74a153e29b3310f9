"""The output folder, the reports, the card and the Hub."""
