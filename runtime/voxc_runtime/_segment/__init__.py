"""From the files of scans to the files of their labels."""
