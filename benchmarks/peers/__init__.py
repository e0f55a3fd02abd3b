"""Compares windowfit with other libraries on real conversations. Run: make peers"""
