import { expect, test } from "vitest";
import { anchorCamera, fitCamera, getCenter, getVisibleRect, revealBox } from "./camera";

const PANE = { width: 400, height: 300 };
const CAMERA = { x: 0, y: 0, k: 1 };
const BOX = { x: 100, y: 100, width: 50, height: 20 };

test("fitCamera shows the whole graph and never magnifies", () => {
  expect(getVisibleRect(fitCamera({ width: 100, height: 3000 }, PANE), PANE).height).toBeGreaterThan(3000);
  expect(fitCamera({ width: 10, height: 10 }, PANE).k).toBe(1);
});

test("revealBox moves the camera only if the box is not visible", () => {
  expect(revealBox(BOX, CAMERA, PANE)).toBe(CAMERA);
  const distantBox = { ...BOX, y: 2000 };
  expect(getCenter(getVisibleRect(revealBox(distantBox, CAMERA, PANE), PANE))).toEqual(getCenter(distantBox));
});

test("anchorCamera compensates for the movement of a box", () => {
  const movedBox = { x: 110, y: 130, width: 70, height: 200 };
  expect(anchorCamera(BOX, movedBox, { ...CAMERA, k: 2 })).toEqual({ x: -40, y: -60, k: 2 });
});
