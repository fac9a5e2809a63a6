// The page for a secured cluster's visitors who have not signed in. The address stays, so a link leads where it should.

import { signIn } from "./api.js";
import { h } from "./dom.js";
import { redraw } from "./place.js";

let failure;

export function login(onSignedIn) {
  async function submit(event) {
    event.preventDefault();
    const { user, secret } = event.target.elements;
    try {
      await signIn(user.value.trim(), secret.value);
      onSignedIn();
    } catch (error) {
      failure = error.message;
      redraw();
    }
  }
  document.title = "Sign in · Skidway";
  return h("form", { class: "card login", onSubmit: submit },
    h("h1", null, "Sign in to Skidway"),
    h("label", null, "User", h("input", { name: "user", required: true, autofocus: true, autocomplete: "username", autocapitalize: "none" })),
    h("label", null, "Secret", h("input", { name: "secret", type: "password", required: true, autocomplete: "current-password" })),
    h("p", { class: "bad", role: "alert" }, failure),
    h("button", { class: "primary" }, "Sign in"));
}
