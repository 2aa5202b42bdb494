"""The files that hold scans and labels. Each imports its library when it is first used."""
