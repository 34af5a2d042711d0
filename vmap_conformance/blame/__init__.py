"""Finds the call at which a fault, a refusal or a fallback arises, and what to do about it."""
