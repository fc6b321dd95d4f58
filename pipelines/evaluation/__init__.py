"""Published labels against human ones: metrics, plots, audits and calibration."""
