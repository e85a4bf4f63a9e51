"""Commands that measure and change no model: backtest, attack, trust, certify and the demo."""
