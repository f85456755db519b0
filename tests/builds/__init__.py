"""Tests of other builds and CPUs: installs, sanitizers and emulators."""
