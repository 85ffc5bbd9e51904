import assert from "node:assert/strict";
import { test } from "node:test";
import { choose, planned, setUp, textOf } from "./support.js";

const { onPage } = setUp({ webgpu: false });

test("without WebGPU the demo still plans, and says why Run is off", () =>
  onPage("", async (page) => {
    await choose(page, "Holders");
    await planned(page);
    const [roomy, tight] = [await planned(page, 200), await planned(page, 100)];
    assert.ok(tight.peak < roomy.peak);
    assert.ok(await page.getByRole("button", { name: "Run", exact: true }).isDisabled());
    assert.match(await textOf(page, ".run"), /Run is off\. This browser.* WebGPU/);
  }));
