"""The images that steps and jobs run on when the site names none."""

# They get the site's `requirement`. Use only official images: anyone could register another name.
STOCK_IMAGES = {
    "launcher": "python:3.11-slim",
    "runtime": "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime",
}
