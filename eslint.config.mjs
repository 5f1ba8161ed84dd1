import js from "@eslint/js";

// Unknown names are the type checker's to find: it knows the browser's.
export default [js.configs.recommended, { rules: { "no-undef": "off" } }];
