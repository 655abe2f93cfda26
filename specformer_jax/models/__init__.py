"""The frozen target model: its architecture, weights and placement on devices."""
