"""Model-written prose, chat, code and Chinese: one file to calibrate on, and one to measure on."""
