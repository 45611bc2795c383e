const cards = [...document.querySelectorAll("article")];
const rows = document.querySelectorAll("#worklist tbody tr");
const [searchInput, statusSelect] = document.querySelectorAll("#search, #status");

function showSlice(slider) {
  const viewer = slider.closest(".viewer");
  viewer.style.setProperty("--index", slider.value);
  viewer.querySelector("output").value = viewer.dataset.slices.split(",")[slider.value];
}

function filterCases() {
  const query = searchInput.value.trim().toLowerCase();
  cards.forEach((card, index) => {
    const hasName = card.querySelector("h3 span").textContent.toLowerCase().includes(query);
    card.hidden = rows[index].hidden = !hasName || !["", card.dataset.status].includes(statusSelect.value);
  });
  document.querySelector("#empty").hidden = cards.some((card) => !card.hidden);
}

for (const slider of document.querySelectorAll(".slices input")) {
  const stage = slider.closest(".viewer").querySelector(".stage");
  slider.addEventListener("input", () => showSlice(slider));
  stage.addEventListener("click", () => slider.focus({ preventScroll: true }));
  // The wheel scrolls the page, unless this viewer has the focus.
  stage.addEventListener("wheel", (event) => {
    if (document.activeElement !== slider) return;
    event.preventDefault();
    slider.valueAsNumber += Math.sign(event.deltaY);
    showSlice(slider);
  }, { passive: false });
}
searchInput.addEventListener("input", filterCases);
statusSelect.addEventListener("change", filterCases);
