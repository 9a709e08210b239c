// Pipelines, from the SPIR-V that the build has put into the library.
#include "backends/shader/glsl/jobs.h"
#include "backends/vulkan/driver.h"

enum status vulkan_make_layout(struct vulkan_backend *vulkan, struct error *error) {
    struct vulkan_device *device = &vulkan->device;
    VkPushConstantRange job = {VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_BYTES};
    VkPipelineLayoutCreateInfo info = {.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                       .pushConstantRangeCount = 1,
                                       .pPushConstantRanges = &job};
    return vulkan_check(
        device->vk.CreatePipelineLayout(device->handle, &info, NULL, &vulkan->layout),
        "make a pipeline layout", error);
}

static VkResult compile(struct vulkan_backend *vulkan, const struct kernel *kernel,
                        VkPipeline *pipeline) {
    struct vulkan_device *device = &vulkan->device;
    VkShaderModuleCreateInfo code = {.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                     .codeSize = vulkan_shaders[kernel->shader].size,
                                     .pCode = vulkan_shaders[kernel->shader].words};
    VkShaderModule module;
    VkResult result = device->vk.CreateShaderModule(device->handle, &code, NULL, &module);
    if (result != VK_SUCCESS)
        return result;
    VkSpecializationMapEntry entries[CONSTANT_LIMIT];
    for (uint32_t i = 0; i < CONSTANT_LIMIT; i++)
        entries[i] = (VkSpecializationMapEntry){i, 4 * i, 4};
    VkSpecializationInfo constants = {CONSTANT_LIMIT, entries, sizeof kernel->constants,
                                      kernel->constants};
    bool cooperates =
        kernel->shader == SHADER_PRODUCT_MATRICES || kernel->shader == SHADER_ATTEND_MATRICES;
    VkComputePipelineCreateInfo info = {
        .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                  .flags =
                      cooperates ? VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT : 0,
                  .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                  .module = module,
                  .pName = "main",
                  .pSpecializationInfo = &constants},
        .layout = vulkan->layout};
    result =
        device->vk.CreateComputePipelines(device->handle, VK_NULL_HANDLE, 1, &info, NULL, pipeline);
    device->vk.DestroyShaderModule(device->handle, module, NULL);
    return result;
}

enum status vulkan_compile(struct shader_backend *backend, const struct kernel *kernel,
                           void **pipeline, struct error *error) {
    VkPipeline made = VK_NULL_HANDLE;
    TRY(vulkan_check(compile(vulkan_of(backend), kernel, &made), "compile a shader", error));
    *pipeline = made;
    return STATUS_OK;
}

void vulkan_free_pipeline(struct shader_backend *backend, void *pipeline) {
    struct vulkan_device *device = &vulkan_of(backend)->device;
    device->vk.DestroyPipeline(device->handle, pipeline, NULL);
}
