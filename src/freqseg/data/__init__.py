"""Data sets: finding, checking and preparing labelled scans."""
