"""The Trainer mixin."""
