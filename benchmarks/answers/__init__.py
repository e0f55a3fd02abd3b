"""Measures a real model's accuracy on fitted prompts. Run: make answers"""
