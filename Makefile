PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
SAMPLES := astronaut.png camera.png chelsea.png coffee.png motorcycle_left.png rocket.jpg

.PHONY: demo test test-slow gpu-check lint backbone

# Captions the photos that come with scikit-image, or those in PHOTOS=dir.
demo: $(INSTALLED)
	@if [ -n "$$PHOTOS" ]; then set -- "$$PHOTOS"; else \
		folder=$$($(BIN)/python -c 'import skimage.data; print(skimage.data.__path__[0])'); \
		for name in $(SAMPLES); do set -- "$$@" "$$folder/$$name"; done; fi; \
	$(BIN)/ray-caption caption -o work/demo --overwrite --show 1000 -- "$$@"

# Two test processes share the cores, so Ray's workers must neither spin nor give way.
PYTEST = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive RAY_worker_niceness=0 PYTHONPATH=$(CURDIR)/tests/support/startup \
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(PYTEST_FLAGS)

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

# Kills, clusters of several nodes, the manual, and real backbones. Tests whose backbone cannot be downloaded are skipped.
test-slow: $(INSTALLED)
	-@$(MAKE) --no-print-directory backbone
	$(PYTEST) -m slow

# For a bare machine with a GPU, so it installs nothing. It takes .venv if that is there.
gpu-check:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests never leave this machine, so those with real weights need them in the hub's cache beforehand.
BACKBONES := timm/resnet50.a1_in1k google/siglip-base-patch16-224
backbone: $(INSTALLED)
	for name in $(BACKBONES); do \
		$(BIN)/python -c "from ray_caption.artifacts.backbone_files import fetch_backbone; fetch_backbone('$$name')" || exit 1; done
	$(BIN)/python -c "from ray_caption.artifacts.backbone_files import read_backbone_file as read; read('$(lastword $(BACKBONES))', 'tokenizer.json')"

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[dev]'
	touch $@
