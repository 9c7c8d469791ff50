// A frame at the size of the window, with zoom. It is a step in the browser's history, so Back closes it.
const MAX_ZOOM = 8, ZOOM_STEP = 1.5;

/** A picture that the wheel, a pinch and `zoomBy` magnify, and that dragging and `panBy` move. */
function zoomable(drawing) {
  const stage = el("div", { class: "stage" }, drawing), pointers = new Map(), box = drawing.viewBox.baseVal;
  const whole = { width: box.width, height: box.height };
  let zoom = 1, x = 0, y = 0;

  function show() {
    const [width, height] = [whole.width / zoom, whole.height / zoom];
    x = Math.min(Math.max(x, 0), whole.width - width);
    y = Math.min(Math.max(y, 0), whole.height - height);
    drawing.setAttribute("viewBox", `${x} ${y} ${width} ${height}`);
  }

  /** The point under (clientX, clientY) stays where it is. By default that is the middle. */
  function zoomBy(factor, at) {
    const fixed = at ? new DOMPoint(at.clientX, at.clientY).matrixTransform(drawing.getScreenCTM().inverse())
      : { x: x + whole.width / zoom / 2, y: y + whole.height / zoom / 2 };
    const before = zoom;
    zoom = Math.min(Math.max(zoom * factor, 1), MAX_ZOOM);
    x = fixed.x - (fixed.x - x) * before / zoom;
    y = fixed.y - (fixed.y - y) * before / zoom;
    show();
  }

  function panBy(across, down) {
    const scale = drawing.getScreenCTM().a;
    x -= across / scale;
    y -= down / scale;
    show();
  }

  const apart = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
  stage.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoomBy(event.deltaY < 0 ? 1.2 : 1 / 1.2, event);
  });
  stage.addEventListener("pointerdown", (event) => pointers.set(event.pointerId, event));
  for (const type of ["pointerup", "pointercancel", "pointerleave"]) stage.addEventListener(type, (event) => pointers.delete(event.pointerId));
  stage.addEventListener("pointermove", (event) => {
    const before = pointers.get(event.pointerId), other = [...pointers.values()].find((p) => p.pointerId !== event.pointerId);
    if (!before) return;
    if (other) zoomBy(apart(event, other) / (apart(before, other) || 1), other);
    else panBy(event.clientX - before.clientX, event.clientY - before.clientY);
    pointers.set(event.pointerId, event);
  });
  return { stage, zoomBy, panBy };
}

/** Opens the dialog at one of a series' cards. */
function enlarge(cards, index) {
  const heading = el("div", {}), body = el("div", { class: "enlarged" });
  let view;

  function show(wanted) {
    index = Math.min(Math.max(wanted, 0), cards.length - 1);
    const data = cards[index];
    view = data.picture && zoomable(picture(data));
    fill(heading, cardHeading("h2", data));
    fill(body, view?.stage ?? el("p", { class: "stage" }, "This frame has no picture."), description(data));
  }

  const zoomIn = () => view?.zoomBy(ZOOM_STEP), zoomOut = () => view?.zoomBy(1 / ZOOM_STEP);
  const onkeydown = (event) => {
    const arrow = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (arrow && event.shiftKey) view?.panBy(-60 * arrow[0], -60 * arrow[1]);
    else if (arrow?.[0]) show(index + arrow[0]);
    else if ("+=".includes(event.key)) zoomIn();
    else if (event.key === "-") zoomOut();
  };
  const dialog = linkRegions(el("dialog", { "aria-label": "Enlarged frame", onkeydown },
    el("div", { class: "bar" }, heading,
      cards.length > 1 && [button("Previous", () => show(index - 1)), button("Next", () => show(index + 1))],
      button("Zoom in", zoomIn), button("Zoom out", zoomOut), outlinesButton(),
      button("Close", () => dialog.close(), { autofocus: "" })),
    body));
  const closeOnBack = () => dialog.close();
  dialog.addEventListener("close", () => {
    removeEventListener("popstate", closeOnBack);
    dialog.remove();
    if (history.state?.enlarged) history.back();
  });
  addEventListener("popstate", closeOnBack);
  history.pushState({ enlarged: true }, "");
  show(index);
  document.body.append(dialog);
  dialog.showModal();
}
